# @package _global_
# Good (1) and bad (2) credit risks, with balanced class weights
# The file is UCI's Statlog German Credit (Hofmann, 1994), with no header.
# For UCI's space-separated german.data, add "data.reader={delim:' '}".
defaults:
  - override /data: table

data:
  path: german-credit-noheader.csv
  target: -1

model:
  class_weights: balanced
