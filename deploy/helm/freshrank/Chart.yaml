apiVersion: v2
name: freshrank
description: An online model server for recommendation rankers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
