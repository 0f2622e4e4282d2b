# A served judge as promptfoo's grader.
# Run `judge serve JUDGE`, then: promptfoo eval -c examples/promptfooconfig.yaml
prompts: ["{{question}}"]
providers: [echo] # Replace with the model under test.
defaultTest:
  options:
    provider:
      id: openai:chat:judge
      config: &server
        apiBaseUrl: http://127.0.0.1:8000/v1
        apiKey: none
tests:
  - vars:
      question: Can I pay by "bank transfer"?
      context: We accept cards and PayPal only.
    assert:
      # The value is the name of a served rubric, or new criteria in your own words.
      - type: g-eval
        value: helpfulness
      - type: llm-rubric
        value: The response is polite.
      # No stock assertion sends a context with the response, so this one sends an item.
      - type: llm-rubric
        value: grounded
        rubricPrompt:
          - role: user
            content: >-
              {"input": {{ question | dump }}, "context": {{ context | dump }},
              "response": {{ output | dump }}, "rubric": {{ rubric | dump }}}
        provider:
          id: openai:chat:judge
          config:
            <<: *server
            response_format: {type: json_object}
