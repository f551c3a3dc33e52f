name: video
root: ???                 # a folder for each class, with video files or folders of frames
label: null               # a regular expression that finds the class in a file's name
classes: null
color: rgb
bands: null
extensions: null
loader: null              # {_target_: a.function}, which reads the file of one frame
