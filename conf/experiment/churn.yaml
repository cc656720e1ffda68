# @package _global_
# Customer churn at a telephone company
# The file is Telco-Customer-Churn.csv in github.com/IBM/telco-customer-churn-on-icp4d.
defaults:
  - override /data: table

data:
  path: telco-customer-churn.csv
  target: Churn
