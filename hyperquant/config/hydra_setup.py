"""Sets Hydra up to read conf/, and to see a team's own files only as checked data."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import initialize_config_dir
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from hyperquant.config import gpu_profiles
from hyperquant.core.locations import CONF
from hyperquant.core.process import replaced

_HYDRAS_OWN_ENTRIES = ("hydra", "_dummy_empty_config_.yaml")


class CheckedProfiles(ConfigSource):
    """The GPU profiles in --config-dir. Hydra's own file source would run resolvers, and let a file set any key."""

    @staticmethod
    def scheme() -> str:
        return "checked"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", "gpu")

    def is_config(self, config_path: str) -> bool:
        group, _, name = config_path.removesuffix(".yaml").partition("/")
        return group == "gpu" and name in gpu_profiles.own_files(Path(self.path))

    def load_config(self, config_path: str) -> ConfigResult:
        name = config_path.removesuffix(".yaml").removeprefix("gpu/")
        profile = gpu_profiles.load(name, Path(self.path)).model_dump(mode="json")
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(profile), header={"package": None})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if config_path == "" and results_filter != ObjectType.CONFIG:
            return ["gpu"]
        if config_path == "gpu" and results_filter != ObjectType.GROUP:
            return sorted(gpu_profiles.own_files(Path(self.path)))
        return []


@contextmanager
def our_hydra(config_dir: Path | None = None) -> Iterator[Any]:
    """Point Hydra at conf/ and at the profiles in `config_dir` inside the block, and give its main object.

    The caller may be a Hydra program too, so its Hydra and its stored configs are set aside for the while.
    """
    # The first call finds the plugins, which store their configs.
    plugins = Plugins.instance()
    store = ConfigStore.instance()
    hydras_own = {name: entry for name, entry in store.repo.items() if name in _HYDRAS_OWN_ENTRIES}
    with replaced(store, repo=hydras_own), replaced(GlobalHydra.instance(), hydra=None):
        initialize_config_dir(str(CONF), job_name="hyperquant", version_base="1.3")
        hydra: Any = GlobalHydra.instance().hydra
        if config_dir:
            plugins.register(CheckedProfiles)
            search_path = hydra.config_loader.get_search_path()
            # It comes before conf/, so that a profile in a later version cannot displace a team's own.
            search_path.prepend("command-line", f"checked://{config_dir}", SearchPathQuery(provider="main"))
            hydra.config_loader.repository.initialize_sources(search_path)
        yield hydra
