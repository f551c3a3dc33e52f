fixed:
  Tokenize:
    tokenizer: ???        # a name on the Hugging Face Hub, or a folder with a tokenizer.json
    max_length: 512
    pad_id: null
train: {}
eval: {}
normalize: unit
