"""The way to a compiled handler: loading its module, regrouping arrays, and the custom call."""
