method: magnitude
windows: 8
tokens: 512
