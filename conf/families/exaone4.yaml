title: EXAONE 4
model_types: [exaone4]
extends: olmo3
