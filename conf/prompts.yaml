# Half of a chat model's `self` samples are its replies to these. The two lists share nothing.
calibration:
  - Explain how a bicycle's gears make climbing easier.
  - Write a Python function that merges two sorted lists, with a test.
  - A tank holds 480 litres and leaks 12 an hour. When is it a quarter full? Show your steps.
  - Write a short story about a lighthouse keeper's last night at work.
  - Décris en français ton plat préféré et la façon de le préparer.
  - Give me a JSON object that describes three planets and their moons.
  - Compare renting and buying a home, in a table.
  - 请用中文介绍一下茶的历史。
evaluation:
  - Why does bread rise, and why does it go stale?
  - Write a SQL query that finds each customer's largest order, and explain it.
  - Three friends share a bill of 87 dollars and tip 15%. What does each pay? Show your steps.
  - Write a letter to a neighbour about a tree that hangs over the fence.
  - Erkläre auf Deutsch, wie ein Regenbogen entsteht.
  - List the steps for changing a flat tyre.
  - Summarise the causes of the French Revolution.
  - Describe en español un día en un mercado de pueblo.

# `bench` has both servers go on from these. A sound export starts most of its answers as its source does.
openings:
  - The capital of France is
  - One, two, three, four, five,
  - Monday, Tuesday, Wednesday,
  - Once upon a
  - The United States of
  - "def add(a, b):\n    return"
  - Thank you very
  - The opposite of hot is

# A GGUF file must cut these, and the prompts above, into the same tokens as its source.
hard_to_tokenize:
  - "It's 3.14159, they'd say: 1234567890 isn't $1,000.00!"
  - "a  b   c\n\n\td\r\ne\n    if x == 1:\n        return {'y': [2]}"
  - "naïve café, Привет, こんにちは, مرحبا, 🙂👍🏽"
