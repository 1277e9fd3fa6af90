workspace(name = "tritonkit")

load("//third_party:repositories.bzl", "declare_repositories")

declare_repositories()
