site_name: sb3_lmc
site_description: The exploration suite for Stable-Baselines3
theme:
  name: readthedocs
  navigation_depth: 2
use_directory_urls: false  # so that site/index.html opens without a server
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [scripts/reference.py]
markdown_extensions:
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [scripts/reference.py]
            docstring_style: sphinx
            docstring_options: {warnings: false}  # tests/test_reference.py checks the arguments
            docstring_section_style: list
            merge_init_into_class: true
            heading_level: 2
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            separate_signature: true

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/rare-reward.md
      - tutorials/robot.md
      - tutorials/how-good.md
      - tutorials/comparing-agents.md
      - tutorials/from-dqn.md
  - How to:
      - choosing-an-agent.md
      - explore.md
      - deep-exploration.md
      - control.md
      - vector-envs.md
      - masks.md
      - memory.md
      - resuming.md
      - export.md
      - zoo.md
      - atari.md
      - cluster.md
      - novelty.md
      - extending.md
      - upgrading.md
  - Reference:
      - reference/dqn.md
      - reference/presets.md
      - reference/tabular.md
      - reference/linear.md
      - reference/certificates.md
      - reference/parts.md
      - reference/envs.md
      - reference/experiments.md
      - reference/commands.md
      - sb3-compatibility.md
      - own-policies.md
      - sweeps.md
      - checkpoints.md
      - environments.md
  - Explanation:
      - langevin-dqn.md
      - explorer.md
      - samplers.md
      - tabular.md
      - linear.md
      - certificates.md
      - proofs.md
      - limits.md
      - architecture.md
      - glossary.md
  - Results:
      - results.md
      - results/explore.md
      - results/control.md
      - results/deep.md
      - results/defaults.md
      - results/pixels.md
      - results/n-chain.md
      - results/speed.md
      - results/samplers.md
      - results/certificates.md
      - results/tabular.md
      - results/linear.md
      - results/reports.md
