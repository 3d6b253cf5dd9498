# Coordinates ranked by the energy that is read out of them.
defaults: [magnitude, _self_]

method: readout
cases: 24
