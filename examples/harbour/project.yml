title: Harbour log entities
description: A spaCy project whose steps are Oarlock's commands. `python -m spacy project run all`

vars:
  work: ../../runs/harbour-project
  steps: 300

workflows:
  all: [config, preprocess, train, evaluate]

commands:
  - name: config
    help: Write spaCy's efficiency config for NER
    script:
      - python -m spacy init config ${vars.work}/config.cfg --lang en --pipeline ner --force
    outputs: ["${vars.work}/config.cfg"]

  - name: preprocess
    help: Turn the annotation files into corpora
    script:
      - oarlock preprocess train.conll --output ${vars.work}/train
      - oarlock preprocess dev.conll --output ${vars.work}/dev
    deps: [train.conll, dev.conll]

  - name: train
    help: Train on all cores, or resume
    script:
      - >-
        oarlock train ${vars.work}/config.cfg --output ${vars.work}/trained
        --paths.train ${vars.work}/train --paths.dev ${vars.work}/dev
        --training.max_steps ${vars.steps}
    no_skip: true

  - name: evaluate
    help: Score the best model, and write a report
    script:
      - >-
        oarlock evaluate ${vars.work}/trained/model-best test.conll
        --output ${vars.work}/metrics.json --report ${vars.work}/report.html
    no_skip: true
