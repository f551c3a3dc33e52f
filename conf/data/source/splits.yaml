# An empty mapping, for you to fill with a source under each of train, val, test and predict.
{}
