__include__: [_cohort.yaml, ../_methods/clam_sb.yaml]
