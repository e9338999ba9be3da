# From this folder: conda env create -f environment.yml (or micromamba create -f environment.yml).
# For CUDA, change pytorch-cpu to pytorch-gpu.
name: bubblelab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - pytorch-cpu>=2.10,<2.17
  - anywidget>=0.9.18
  - cloudpickle>=3.0
  - filelock>=3.13
  - ipywidgets>=7.7.1
  - jupyterlab>=4.2
  - lazy-loader>=0.4
  - markdown-it-py>=3.0
  - matplotlib-base>=3.9
  - mdit-py-plugins>=0.4
  - nbval>=0.11
  - numpy>=1.26
  - nbformat>=5.9
  - packaging>=23
  - pillow>=10.0
  - psutil>=5.9
  - pygments>=2.17
  - python-dateutil>=2.8.2
  - python-xxhash>=3.5
  - tqdm>=4.66
  - pip
  - pip:
      - chardet>=7.8
      - -e .
