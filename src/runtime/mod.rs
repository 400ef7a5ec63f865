//! Runs containers: the keeper, the launcher, cgroups, seccomp and logs. It knows nothing of Kubernetes objects.

mod spec;

pub use spec::*;
