# The files beside a source's weights that its export keeps, as patterns in lower case. An export gets published, so
# all others stay behind. Remote code is kept too: the modules that an `auto_map` names, and those that they import.

# An export needs one of these.
vocabularies: [tokenizer.json, "*.model", "tokenizer.model.*", vocab.json, vocab.txt, tekken.json, "*.tiktoken"]

for_serving:
  - generation_config.json
  - tokenizer_config.json
  - special_tokens_map.json
  - added_tokens.json
  - merges.txt
  - "chat_template*.jinja"
  - chat_template.json
  - "additional_chat_templates/*.jinja"
  - "*processor_config.json"
  - system_prompt.txt

# The source's card, its licence, and the terms that go with it.
for_people:
  names: [readme, "*licen[sc]e", "licen[sc]e[-_]*", notice, notices, copying, "*use_policy", third_party_notices, "terms*"]
  suffixes: ["", .txt, .md, .pdf, .rst]
