# The balanced basis, with the same tiers in every layer.
defaults: [readout, _self_]

method: balanced
