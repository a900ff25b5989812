method: grid
parameters: {model.heads: {value: 2}}
