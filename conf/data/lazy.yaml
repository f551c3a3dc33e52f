# Every argument of LazyDataModule. The Python signature takes its defaults from this file.
defaults:
  - source: image_folder
  - storage: memmap
  - pipeline: auto
  - _self_
  - optional /lazydata_flags@_here_: flagged

_target_: lightning_lazydata.LazyDataModule
_recursive_: false

split:                    # train, val, test: a fraction, a count, a key pattern or a list file
  train: auto             # all that is left
  val: auto               # 0.1, unless the source has its own
  test: auto              # 0.1, unless the source has splits of its own or `folds` is set
  seed: 0
  stratify: true
  group: null             # a regular expression on the key
  stable: false
  folds: null
  fold: 0

exclude: null             # keys, patterns or list files of samples to leave out
schedule: null            # edits of the pipeline, each from an epoch on: {0: {size: 128}, 10: {size: 224}}
codec: raw                # raw, png, jpeg, float16, or {name: jpeg, quality: 90}
cache_dir: null           # $LAZYDATA_CACHE, else the user's cache folder
local_cache_dir: null     # a folder on the node's own disk, to which shards are copied in the background
rescan: true              # false trusts the last listing of the source
decode: workers           # or device, with codec jpeg
batch_size: 64
eval_batch_size: null     # batch_size
num_workers: auto
seed: null                # seed_everything's, else 0
shuffle: true             # true, false or shards
drop_last: false
group_by_length: false
balance: null             # classes, or a field of weights
samples_per_epoch: null
sampler: null             # {name: repeated, times: 3}, {name: pk, per_class: 4}, or a function's _target_
patches: null             # a window's size, or {size: [h, w], stride: [h, w], foreground: 0.5}
clip: null                # a number of frames, or {frames: 16, stride: 2, eval_clips: 3}
kinds: null               # further fields that move with the image: {after: image, depth: map}
aligned: null             # false gives each image of a sample its own draws
flip_pairs: null          # the keypoints that a mirror swaps: [[1, 2], [3, 4]]; by default, the source's
as_dict: false
channels_last: false
on_error: raise           # or skip
accept: null              # the names of checks that are to let the data pass, as their errors give them
executor: null            # local processes; or their number, or a Dask scheduler's tcp://host:port
collate_fn: null
pin_memory: null          # on with a Trainer on CUDA
persistent_workers: true
prefetch_factor: 2
timeout: 0
multiprocessing_context: null
worker_init_fn: null
