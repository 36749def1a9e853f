"""Config fields that the general rules get wrong, by model type, or a function of the width."""

OVERRIDES = {}
