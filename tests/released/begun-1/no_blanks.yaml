extends: quick
decode.min_length: 1
