"""What a DataModule holds, cut by how long each thing lives.

    Settings   the parsed arguments
    Listing    the source's index and its splits      list_index(settings, scan_source(...), trained)
    Prepared   a listing with its cached samples      build(settings, listing)
    Trained    what a model depends on, which goes into checkpoints

Each is a frozen value. `ModuleState` holds the current ones, and is the only thing that replaces them.
"""
