galaxy_info:
  author: The gpufence developers
  description: Installs gpufence, adds it to HTCondor or Slurm, and sets its mode
  license: Apache-2.0
  min_ansible_version: "2.14"
