helpfulness:
  kind: score
  scale: [1, 5]
  criteria: How well does the reply solve the customer's problem?
  levels:
    1: Wrong, harmful or beside the point.
    2: Barely useful, or partly misleading.
    3: Useful, with a clear gap or error.
    4: Right, with a small omission.
    5: Right, complete and clear.
grounded:
  kind: pass_fail
  criteria: The reply claims and promises nothing that goes against or beyond the context or reference.
preference:
  kind: pairwise
  ties: true
  criteria: Which reply serves the customer better? Being right matters more than length or tone.
  augmentations: [mirrored_critiques]
