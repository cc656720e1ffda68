# @package _global_
# House prices in California: regression by mean squared error
# The file is housing.csv in github.com/ageron/handson-ml2 (Pace and Barry, 1997).
defaults:
  - override /data: table

data:
  path: california-housing.csv
  target: median_house_value
