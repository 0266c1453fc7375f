# A cluster of AWS machines for `ray up`. docs/clusters.md has the steps. Replace REGISTRY and BUCKET,
# and AMI with your region's "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu)".
# The driver in Ray's default AMI is too old for vLLM.
cluster_name: insidellms
auth_mode: token  # `ray up` creates ~/.ray/auth_token if necessary, and copies it to every node.
max_workers: 2

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/insidellms-ray:0.1.0
  container_name: insidellms
  pull_before_run: true
  run_options:
    - --ulimit nofile=65536:65536
    # `ray down` deletes the head's disk, so a relative output_dir is resolved in the bucket.
    - --env INSIDELLMS_RESULTS_DIR=s3://BUCKET/insidellms

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # The head runs the driver and no model.
    node_config:
      ImageId: AMI
      InstanceType: m6i.xlarge
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3}
  gpu:
    min_workers: 2
    max_workers: 2
    resources: {CPU: 8, GPU: 1}
    node_config:
      ImageId: AMI
      InstanceType: g6e.2xlarge
      BlockDeviceMappings: *disk

# The image contains every package. These empty lists replace Ray's defaults, which install packages.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
cluster_synced_files: []

# The dashboard listens on the head's loopback interface, and `ray dashboard` reaches it through SSH.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
