# habitat-sim's own environment. Do not install navwam-harness in it or activate it: the commands
# find it by this name, and run habitat-sim in a worker process.
#
# To upgrade from 0.4.0, create this environment, install navwam-harness in Python 3.14, and then
# remove the old one: conda env remove -n navwam-harness
name: navwam-habitat
channels:
  - conda-forge
  - aihabitat
  - nodefaults
dependencies:
  - python=3.9
  - numpy=1.26.4
  - habitat-sim=0.3.3
  - headless
  - pip
  - pip:
      - habitat-lab==0.3.320250127 # only for harness.bench and the parity tests
