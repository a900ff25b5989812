extends: quick
model.dropout: 0.2
