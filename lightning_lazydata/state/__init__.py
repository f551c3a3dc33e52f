"""What a DataModule holds, cut by how long each thing lives.

    Settings   the parsed arguments
    Listing    the source's index and its splits, from `draft_listing` and `final_listing`
    Prepared   a listing with its cached samples, from `build`
    Trained    what a model depends on, which goes into checkpoints

Each is a frozen value. `ModuleData` holds the current ones, and only its subclass `ModuleState` replaces them.
"""
