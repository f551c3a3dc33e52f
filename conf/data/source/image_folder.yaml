name: image_folder
root: ???                 # a folder or a zip
label: null               # a regular expression that finds the class in a file's name
classes: null
color: rgb
bands: null               # which channels to take, from 0, such as [3, 2, 1]
extensions: null          # the files to list, such as [.dcm]
loader: null              # {_target_: a.function}, which reads the file at a path
