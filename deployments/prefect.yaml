# Deploys the flow `stage` to a work pool of your own. Install stagein where its workers run:
#
#   prefect work-pool create gpu-nodes --type process
#   prefect deploy --all
#   prefect worker start --pool gpu-nodes        # on the machine that should get the data
#   prefect deployment run stage/nemotron --param force=true
#
# The server stores parameters, so keep credentials in the worker's environment and not in a URL.
name: stagein

pull: []   # the flow is installed, so there is no code to fetch

deployments:
  - name: nemotron
    entrypoint: stagein.flows.stage:stage
    work_pool:
      name: gpu-nodes
    schedules:
      - cron: "0 3 * * *"
    parameters:   # every option of `stagein sync` is one
      source: s3://corpora/nemotron
      dest: /scratch/data/nemotron
      prune: true
      min_free: 50G
