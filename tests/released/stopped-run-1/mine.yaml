method: grid
parameters: {model.heads: {value: 1}}
