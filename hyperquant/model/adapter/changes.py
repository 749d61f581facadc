"""Works out from the headers what each of an adapter's tensors does to its base, as peft's merge_and_unload does it."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

from hyperquant.core.errors import Problem, RequestError, some
from hyperquant.model.adapter.options import SAVE_AGAIN, LoraOptions
from hyperquant.model.adapter.places import Places
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.change import Change, Update
from hyperquant.model.checkpoint import FLOATS, Checkpoint, Tensor
from hyperquant.model.soundness import MERGE_THE_ADAPTER

_PREFIX = "base_model.model."
# The ends of the names of peft's own tensors. Some trainers leave the adapter's name in them.
_PARTS = {
    "a": r"lora_A(\.default)?\.weight|lora_embedding_A(\.default)?",
    "b": r"lora_B(\.default)?\.weight|lora_embedding_B(\.default)?",
    "bias": r"lora_B(\.default)?\.bias",
    "magnitude": r"lora_magnitude_vector(\.default)?(\.weight)?",
    "tokens": r"token_adapter\.trainable_tokens_delta(\.default)?",
}
_PART = re.compile(r"\.(?:" + "|".join(f"(?P<{part}>{end})" for part, end in _PARTS.items()) + ")$")
# The modules that peft and torch put around a model's own.
_WRAPPER = re.compile(
    r"\b(base_layer|token_adapter|original_module|modules_to_save(\.default)?|_orig_mod|_checkpoint_wrapped_module)\."
)
_OTHER_BASE = "If it was trained on another base, name that one with recipe.base_model=."


@dataclass
class _Target:
    """A module that peft has wrapped, and the adapter's tensors for it, by their keys in `_PARTS`."""

    module: str
    depth: int
    """A module is wrapped once for each of its target parameters. This counts the wrappers around this one."""
    parts: dict[str, str] = field(default_factory=dict)


class Changes:
    """What an adapter makes of its base's tensors. Raises RequestError unless each of its tensors finds its place."""

    def __init__(self, adapter: Checkpoint, options: LoraOptions, base: Checkpoint, anatomy: Anatomy) -> None:
        assert anatomy.embedding is not None
        assert anatomy.head is not None
        self._adapter = adapter
        self._options = options
        self._base = base
        self._embedding = anatomy.embedding
        self._head = anatomy.head.weight_name
        self._places = Places(base, anatomy, self._head)
        self._refused: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._placed: set[str] = set()
        self.tensors = dict(base.tensors)
        """The headers of the merged model."""
        self.by_tensor: dict[str, Change] = {}

        saved, targets = self._sort_tensors()
        was_tied = base.is_tied or anatomy.head_is_embedding
        self.unties_head = was_tied and self._trained_an_end_alone(saved, targets)
        self._is_tied = was_tied and not self.unties_head
        if self.unties_head:
            self.tensors[self._head] = base.tensors[self._embedding]
            self.by_tensor[self._head] = Change(self._embedding)

        for name, stored in saved.items():
            self._place_saved(name, stored)
        self._place_targets(targets)
        self._finish_the_ends()
        self._refuse_lost_copies(saved, targets)
        self._require_all_placed()

    def _sort_tensors(self) -> tuple[dict[str, str], list[_Target]]:
        """The tensors that the adapter holds whole, by their names in the model; and the modules that it updates."""
        saved: dict[str, str] = {}
        targets: dict[str, _Target] = {}
        for stored in sorted(self._adapter.tensors, key=_loading_order):
            name = stored.removeprefix(_PREFIX)
            match = _PART.search(name)
            if match is None:
                name = _WRAPPER.sub("", name)
                if name in saved:
                    self._placed.add(saved[name])
                saved[name] = stored
                continue
            wrapped = name[: match.start() + 1]
            if wrapped not in targets:
                targets[wrapped] = _Target(_WRAPPER.sub("", wrapped).removesuffix("."), wrapped.count(".base_layer"))
            targets[wrapped].parts[str(match.lastgroup)] = stored
        return saved, list(targets.values())

    def _trained_an_end_alone(self, saved: dict[str, str], targets: list[_Target]) -> bool:
        """An update, or a copy in `modules_to_save`, reaches no tied module in training, unless peft is told so."""
        if self._options.ensure_weight_tying:
            return False
        trained = [name for name in saved if self._options.saves_a_copy_of(name.removesuffix(".weight"))]
        trained += [f"{target.module}.weight" for target in targets if "a" in target.parts]
        return any(self._places.find(name) in (self._embedding, self._head) for name in trained)

    def _find(self, name: str) -> str | None:
        """The merged model's tensor of this name. What is done to a tied head is done to the embedding."""
        found = self._places.find(name)
        if found == self._head and self._is_tied:
            return self._embedding
        return found

    def _change(self, name: str) -> Change:
        return self.by_tensor.get(name, Change(name))

    def _shape(self, stored: str) -> tuple[int, ...]:
        return self._adapter.tensors[stored].shape

    def _place_saved(self, name: str, stored: str) -> None:
        place = self._find(name)
        if place is None:
            return
        old = self.tensors[place]
        shape = self._shape(stored)
        has_a_row_for_each_token = place in (self._embedding, self._head, self._head.removesuffix("weight") + "bias")
        is_resized = has_a_row_for_each_token and len(shape) == len(old.shape) and shape[1:] == old.shape[1:]
        if shape != old.shape and not is_resized:
            self._refuse_shapes([stored], place)
        elif old.dtype in FLOATS and self._adapter.tensors[stored].dtype not in FLOATS:
            self._refuse([stored], "It is stored quantized.", MERGE_THE_ADAPTER)
        else:
            self.tensors[place] = Tensor(old.dtype, shape, old.file)
            self.by_tensor[place] = Change(stored, starts_in_adapter=True)
            self._placed.add(stored)

    def _place_targets(self, targets: list[_Target]) -> None:
        on_experts = defaultdict(list)
        for target in targets:
            place = self._find(f"{target.module}.weight")
            parts = target.parts
            if any(self._adapter.tensors[stored].dtype not in FLOATS for stored in parts.values()):
                self._refuse(list(parts.values()), "It is not in FP32, FP16 or BF16.", SAVE_AGAIN)
            elif place is None or len(self.tensors[place].shape) != 2:
                on_experts[target.module].append(target)
            elif "tokens" in parts:
                self._place_tokens(target, place)
            elif "a" in parts and "b" in parts:
                self._place_update(target, place)
            else:
                self._refuse(list(parts.values()), "The other factor of its update is missing.", SAVE_AGAIN)
        for module, wrappers in on_experts.items():
            self._place_on_experts(module, wrappers)

    def _place_update(self, target: _Target, place: str) -> None:
        options = self._options
        name = target.module
        a, b = target.parts["a"], target.parts["b"]
        is_embedding = ".lora_embedding_A" in a
        is_parameter = options.targets_parameter(f"{name}.weight")
        is_tied_end = self._is_tied and place == self._embedding
        if is_parameter:
            name += ".weight"
        elif not options.targets_module(name) and not (is_tied_end and options.ensure_weight_tying):
            message = "The adapter's config does not target its module, so peft would leave it out."
            self._refuse([a, b], message, "Restore the adapter_config.json that was saved with these tensors.")
            return
        outputs, inputs = self.tensors[place].shape
        if is_embedding:
            outputs, inputs = inputs, outputs
        if not self._factors_fit(a, b, options.rank_of(name), inputs, outputs, place):
            return

        magnitude = target.parts.get("magnitude")
        if options.use_dora != (magnitude is not None) or (magnitude and self._shape(magnitude) != (outputs,)):
            message = f"use_dora is {str(options.use_dora).lower()}, and its lora_magnitude_vector does not fit that."
            self._refuse(list(target.parts.values()), message, SAVE_AGAIN)
            return
        if is_tied_end and magnitude:
            message = "DoRA trains a magnitude for each of two tied ends, which one matrix cannot hold."
            self._refuse([magnitude], message, "Train it without use_dora, or without ensure_weight_tying.")
            return
        change = self._change(place)
        taken = options.part_taken_from_base
        if change.starts_in_adapter:
            taken = None  # The layer was saved as the initialisation left it.
        rounds_first = is_embedding or is_parameter or options.init_lora_weights == "mica"
        update = Update(a, b, options.scale_of(name), rounds_first, is_embedding, magnitude, taken)
        # Ends that stay tied are trained with one update, which peft saves for each.
        if not (is_tied_end and change.updates):
            self.by_tensor[place] = replace(change, updates=(*change.updates, update))
        self._placed.update(filter(None, (a, b, magnitude)))
        if "bias" in target.parts:
            self._place_bias(target, update.scale)

    def _place_bias(self, target: _Target, scale: float) -> None:
        stored = target.parts["bias"]
        place = self._find(f"{target.module}.bias")
        if place is None:
            message = "It is of lora_bias, but the base's layer has no bias to add it to. peft cannot merge it either."
            self._refuse([stored], message, "Train with lora_bias=False.")
        elif self._shape(stored) != self.tensors[place].shape:
            self._refuse_shapes([stored], place)
        else:
            self.by_tensor[place] = replace(self._change(place), added=(stored, scale))
            self._placed.add(stored)

    def _place_tokens(self, target: _Target, place: str) -> None:
        stored = target.parts["tokens"]
        tokens = tuple(self._options.trained_tokens_of(target.module))
        rows, columns = self.tensors[place].shape
        if self._shape(stored) != (len(tokens), columns):
            self._refuse([stored], "It does not have a row for each of the trainable_token_indices.", SAVE_AGAIN)
        elif not all(0 <= token < rows for token in tokens):
            message = f"trainable_token_indices names tokens beyond the {rows:,} rows of {place}."
            self._refuse([stored], message, "Save the adapter again, with save_embedding_layers=True.")
        else:
            change = self._change(place)
            self.by_tensor[place] = replace(change, rows=(*change.rows, (stored, tokens)))
            self._placed.add(stored)

    def _place_on_experts(self, module: str, wrappers: list[_Target]) -> None:
        """The tensors' names do not say which parameter they are for, but the innermost wrapper has the first."""
        options = self._options
        parameters = self._places.parameters_of(module)
        if len(parameters) != len(wrappers):
            parameters = [fused for fused in parameters if options.targets_parameter(fused.name)]
        if len(parameters) != len(wrappers) or options.use_dora or options.part_taken_from_base:
            return
        if not options.lays_out_experts_as_today(self._base.model_type):
            message = f"peft {options.peft_version or 'before 0.18'} may have stored this update to experts transposed."
            fix = "Merge it with the peft and transformers that it was trained with, and name the saved folder."
            self._refuse([stored for target in wrappers for stored in target.parts.values()], message, fix)
            return
        wrappers.sort(key=lambda target: -target.depth)
        for target, fused in zip(wrappers, parameters, strict=True):
            if target.parts.keys() != {"a", "b"}:
                continue
            a, b = target.parts["a"], target.parts["b"]
            rank = options.rank_of(fused.name) * fused.count
            if self._factors_fit(a, b, rank, fused.inputs, fused.outputs, fused.name):
                update = Update(a, b, options.scale_of(fused.name), rounds_first=True)
                for place, share in fused.shares.items():
                    self.by_tensor[place] = replace(self._change(place), updates=(replace(update, experts=share),))
                self._placed.update((a, b))

    def _factors_fit(self, a: str, b: str, rank: int, inputs: int, outputs: int, place: str) -> bool:
        if (self._shape(a), self._shape(b)) == ((rank, inputs), (outputs, rank)):
            return True
        if self._shape(a)[1:] == (inputs,) and self._shape(b)[:1] == (outputs,):
            self._refuse([a, b], "Its rank is not the one that r and rank_pattern give it.", SAVE_AGAIN)
        else:
            self._refuse_shapes([a, b], place)
        return False

    def _finish_the_ends(self) -> None:
        embedding = self.tensors[self._embedding]
        change = self._change(self._embedding)
        if change.rows and (change.updates or (self.unties_head and self._change(self._head).updates)):
            message = "The embedding has trainable_token_indices, and also an update of its own or of its tied head."
            self._refuse([change.rows[0][0]], message, MERGE_THE_ADAPTER)
        if self._is_tied:
            # A base may store its tied head all the same.
            if self._head in self.tensors and self._embedding in self.by_tensor:
                self.tensors[self._head] = embedding
                self.by_tensor[self._head] = change
            return
        rows = self.tensors[self._head].shape[0]
        base_head = self._base.tensors.get(self._head, self._base.tensors[self._embedding])
        were_equal = base_head.shape[0] == self._base.tensors[self._embedding].shape[0]
        if were_equal and rows != embedding.shape[0]:
            message = f"With the adapter, the embedding has {embedding.shape[0]:,} rows, but the head has {rows:,}."
            self._refuse(["model"], message, "Save the adapter again, with save_embedding_layers=True.")

    def _refuse_lost_copies(self, saved: dict[str, str], targets: list[_Target]) -> None:
        """Without this, the base's values would stand in for what the config says was trained."""
        lost = []
        for module in self._options.modules_to_save:
            is_in_the_base = any(f".{module}." in f".{name}" for name in (*self._base.tensors, self._head))
            is_the_tied_head = self._options.ensure_weight_tying and self._find(f"{module}.weight") == self._embedding
            if is_in_the_base and not is_the_tied_head and not any(f".{module}." in f".{name}" for name in saved):
                lost.append(f"modules_to_save: {module}")
        if self._options.trainable_token_indices and not any("tokens" in target.parts for target in targets):
            lost.append("trainable_token_indices")
        if lost:
            self._refuse(lost, "The adapter's config has this, but its file has no tensor for it.", SAVE_AGAIN)

    def _refuse(self, tensors: list[str], message: str, fix: str) -> None:
        self._refused[message, fix] += tensors
        self._placed.update(tensors)

    def _refuse_shapes(self, tensors: list[str], place: str) -> None:
        fix = _OTHER_BASE
        if place in (self._embedding, self._head):
            fix += " If tokens were added, save the adapter with save_embedding_layers=True."
        self._refuse(tensors, f"Its shape does not fit its layer in {self._base.name}.", fix)

    def _require_all_placed(self) -> None:
        left = self._adapter.tensors.keys() - self._placed
        if left:
            message = f"hyperquant finds no place for it in {self._base.name}."
            self._refuse(sorted(left), message, f"{_OTHER_BASE} Otherwise: {MERGE_THE_ADAPTER}")
        if self._refused:
            raise RequestError(*(Problem(some(tensors, 2), *reason) for reason, tensors in self._refused.items()))


def _loading_order(stored: str) -> tuple[bool, bool, bool, str]:
    """Of two tensors for one place, the later counts.

    peft may save a trained module beside its original and a second copy, and it loads a tied head after the embedding.
    """
    return ".original_module." not in stored, ".modules_to_save." not in stored, "lm_head." in stored, stored
