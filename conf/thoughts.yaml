# How models mark the thoughts that they write before an answer. A task scores only what follows the end.
marks:
  <think>: </think>
  <thinking>: </thinking>
  <seed:think>: </seed:think>
  <mm:think>: </mm:think>
  "[THINK]": "[/THINK]"
  ◁think▷: ◁/think▷
  <|channel|>analysis: <|channel|>final<|message|>
  <|channel>thought: <channel|>

# How many tokens a model may think for, beyond those that the task gives its answer. Its context is a limit too.
most_tokens: 8192
