# Collections whose names tell the person in a way of their own. The first group is a number, and each run of
# `cases_a_person` numbers, counting from 1, is one person.
- {pattern: '(?:^|/)hippocampus_(\d+)$', cases_a_person: 2, person: hippocampus pair} # Decathlon: a crop for each side.
