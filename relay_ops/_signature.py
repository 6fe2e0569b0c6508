"""The attributes in which an importer says what the parameters and results of `main` mean."""

OUTPUT_NAMES = "takeput.output_names"
# The initial value of each tensor that is kept between calls. These are the last parameters, and
# their new values are the last results.
STATE = "takeput.state"
# The default values of the optional parameters, which come last, just before the state.
DEFAULTS = "takeput.defaults"
# Whether the source model requires a build with `deterministic=True`.
DETERMINISTIC = "takeput.deterministic"

# Functions that a compiled model has beside `main`.
FIRST_STATE = "first_state"
UNDO = "undo"
