defaults: [custom, _self_]

source: bundled_delta
