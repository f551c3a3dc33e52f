name: lines
root: ???                 # a file, a folder of them, or a pattern such as "part-*.jsonl"
format: auto              # plain, tsv or jsonl; by the extension
text: text                # the JSON key of the text
label: label              # the JSON key of the label; null for no labels, in any format
label_type: auto          # class or regression
header: null              # whether to pass over each file's first line
classes: null
encoding: utf-8
