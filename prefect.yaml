name: funnel-router

deployments:
  - name: study
    entrypoint: flows.study:study
    description: Cluster the data, train an expert a cluster, and score the experts against baselines.
    work_pool:
      name: funnel-router
