# @package _global_
# Binary sentiment of sentences from film reviews
# The file is in UCI's Sentiment Labelled Sentences (Kotzias et al., 2015).
defaults:
  - override /data: table

data:
  path: imdb_labelled.txt
  target: -1
