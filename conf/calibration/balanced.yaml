# The balanced basis, with each layer's share of the bytes chosen by the same loss gradients.
defaults: [basis, _self_]

allot: true
