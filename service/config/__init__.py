"""The queue file: parsing, validation and import from YARN.

`queue_file` is the entry point. It extracts the file with `configmap`, decodes it with `schema`,
and reads each partition with `tree` and `placement_rules`. `tree` delegates to `acl`, `properties`,
`quotas`, `quota_validation` and `user_limits`. Warnings, including those from `lint`, are collected
in a `ParseContext`.
"""
