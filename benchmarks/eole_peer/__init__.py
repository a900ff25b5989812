"""Times two peers on our data: Eole for training, Eole and CTranslate2 for decoding."""
