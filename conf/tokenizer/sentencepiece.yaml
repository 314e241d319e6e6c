# Trained on the data.
path: null
