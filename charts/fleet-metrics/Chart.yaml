apiVersion: v2
name: fleet-metrics
description: The Kubernetes metrics APIs for a whole fleet of clusters
version: 0.1.0
appVersion: 0.1.0
