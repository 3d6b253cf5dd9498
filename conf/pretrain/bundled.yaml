# The bundled base.
defaults: [default, _self_]

schedule:
  updates: 4500
