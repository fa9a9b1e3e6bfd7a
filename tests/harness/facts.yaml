# Three kinds of request to a model, over facts.jsonl (model-labelled). Run from this folder.
group: facts
task:
  - task: facts_choice
    <<: &data
      dataset_path: json
      dataset_kwargs: {data_files: {test: facts.jsonl}}
      test_split: test
      doc_to_text: "Question: {{question}}\nAnswer:"
    output_type: multiple_choice
    doc_to_choice: choices
    doc_to_target: label
    metric_list: [{metric: acc}, {metric: acc_norm}]
  - task: facts_generate
    <<: *data
    output_type: generate_until
    num_fewshot: 2
    doc_to_target: "{{choices[label]}}"
    generation_kwargs: {until: ["\n", "."], max_gen_toks: 16, do_sample: false}
    metric_list: [{metric: exact_match, regexes_to_ignore: ["^ "]}]
  - task: facts_perplexity
    <<: *data
    output_type: loglikelihood_rolling
    doc_to_text: ""
    doc_to_target: "{{question}} {{choices[label]}}."
    metric_list: [{metric: bits_per_byte}]
