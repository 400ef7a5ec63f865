//! A pod's volumes.

use serde_json::{Map, Value};

use super::view::unexpected;
use super::{FromJson, ObjectFieldSelector, Quantity, ResourceFieldSelector, ToJson};
use crate::sys::{Context, Result};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Volume {
    pub name: String,
    pub source: VolumeSource,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VolumeSource {
    EmptyDir(EmptyDirVolume),
    HostPath(HostPathVolume),
    ConfigMap(ConfigMapVolume),
    Secret(SecretVolume),
    DownwardApi(DownwardApiVolume),
    Projected(ProjectedVolume),
    PersistentVolumeClaim(ClaimVolume),
    /// Any other kind, by its field name, such as `nfs`.
    Other(String),
}

impl Default for VolumeSource {
    fn default() -> Self {
        Self::EmptyDir(EmptyDirVolume::default())
    }
}

impl FromJson for Volume {
    fn fill(&mut self, value: &Value) -> Result<()> {
        for (key, value) in value.as_object().ok_or_else(|| unexpected(value))? {
            if key == "name" {
                self.name = String::read(value)?;
            } else if !value.is_null() {
                self.source = read_source(key, value).context(|| key)?;
            }
        }
        Ok(())
    }
}

fn read_source(kind: &str, value: &Value) -> Result<VolumeSource> {
    Ok(match kind {
        "emptyDir" => VolumeSource::EmptyDir(FromJson::read(value)?),
        "hostPath" => VolumeSource::HostPath(FromJson::read(value)?),
        "configMap" => VolumeSource::ConfigMap(FromJson::read(value)?),
        "secret" => VolumeSource::Secret(FromJson::read(value)?),
        "downwardAPI" => VolumeSource::DownwardApi(FromJson::read(value)?),
        "projected" => VolumeSource::Projected(FromJson::read(value)?),
        "persistentVolumeClaim" => VolumeSource::PersistentVolumeClaim(FromJson::read(value)?),
        other => VolumeSource::Other(other.to_owned()),
    })
}

impl ToJson for Volume {
    fn to_value(&self) -> Value {
        let (kind, source) = match &self.source {
            VolumeSource::EmptyDir(source) => ("emptyDir", source.to_value()),
            VolumeSource::HostPath(source) => ("hostPath", source.to_value()),
            VolumeSource::ConfigMap(source) => ("configMap", source.to_value()),
            VolumeSource::Secret(source) => ("secret", source.to_value()),
            VolumeSource::DownwardApi(source) => ("downwardAPI", source.to_value()),
            VolumeSource::Projected(source) => ("projected", source.to_value()),
            VolumeSource::PersistentVolumeClaim(source) => ("persistentVolumeClaim", source.to_value()),
            VolumeSource::Other(kind) => (kind.as_str(), Value::Object(Map::new())),
        };
        serde_json::json!({ "name": self.name, kind: source })
    }
}

choices! {
    pub enum HostPathType {
        Unchecked as "", DirectoryOrCreate, Directory, FileOrCreate, File, Socket, CharDevice, BlockDevice,
    }
}

views! {
    pub struct EmptyDirVolume {
        /// Empty for disk, `Memory`, or `HugePages` with an optional size.
        medium: String,
        size_limit: Option<Quantity>,
    }

    pub struct HostPathVolume {
        path: String,
        kind as "type": HostPathType,
    }

    pub struct ConfigMapVolume {
        name: String,
        items: Vec<KeyToPath>,
        default_mode: Option<u32>,
        optional: bool,
    }

    pub struct SecretVolume {
        secret_name: String,
        items: Vec<KeyToPath>,
        default_mode: Option<u32>,
        optional: bool,
    }

    pub struct KeyToPath {
        key: String,
        path: String,
        mode: Option<u32>,
    }

    /// Also a projection, which has no default mode of its own.
    pub struct DownwardApiVolume {
        items: Vec<DownwardApiFile>,
        default_mode: Option<u32>,
    }

    pub struct DownwardApiFile {
        path: String,
        field_ref: Option<ObjectFieldSelector>,
        resource_field_ref: Option<ResourceFieldSelector>,
        mode: Option<u32>,
    }

    pub struct ProjectedVolume {
        sources: Vec<VolumeProjection>,
        default_mode: Option<u32>,
    }

    pub struct VolumeProjection {
        secret: Option<ObjectProjection>,
        config_map: Option<ObjectProjection>,
        downward_api as "downwardAPI": Option<DownwardApiVolume>,
        service_account_token: Option<TokenProjection>,
        cluster_trust_bundle: Option<Box<Value>>,
        pod_certificate: Option<Box<Value>>,
    }

    /// Of a ConfigMap or Secret.
    pub struct ObjectProjection {
        name: String,
        items: Vec<KeyToPath>,
        optional: bool,
    }

    pub struct TokenProjection {
        audience: String,
        expiration_seconds: Option<i64>,
        path: String,
    }

    pub struct ClaimVolume {
        claim_name: String,
        read_only: bool,
    }
}
