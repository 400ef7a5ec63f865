//! Takes an image from a registry or an archive into the store: manifest, configuration, layers, record.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::job::{Job, Stage};
use super::layer::stream::Measured;
use super::layer::unpack;
use super::oci::{self, Configuration, Descriptor, MAX_DOCUMENT, Manifest};
use super::record::{Access, Record};
use super::reference::Digest;
use super::store::{CHECKPOINT_BYTES, Claim, discard};
use super::{Inner, PullError, Reference, platform};
use crate::sys::{Context, Error, Result, printable};

const MAX_INDEX_DEPTH: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Document {
    Manifest,
    Configuration,
}

pub trait Source {
    /// At most `MAX_DOCUMENT` bytes, which the caller checks.
    fn document(&mut self, kind: Document, descriptor: &Descriptor) -> Result<Vec<u8>, PullError>;

    /// A file placed at the start of the blob, whose size and digest are checked. A download goes to `spool`.
    fn layer(&mut self, descriptor: &Descriptor, spool: &Path) -> Result<File, PullError>;

    /// An archive often holds only some of the platforms that its index lists.
    fn offers(&self, _manifest: &Descriptor) -> bool {
        true
    }

    fn access(&self) -> Access;

    /// Whether the image could be fetched from here again.
    fn is_registry(&self) -> bool {
        false
    }
}

/// An image as its source describes it.
pub struct Plan {
    pub digest: Digest,
    pub configuration: Vec<u8>,
    pub layers: Vec<Descriptor>,
}

pub fn fetch(source: &mut dyn Source, kind: Document, descriptor: &Descriptor) -> Result<Vec<u8>, PullError> {
    let mut checked = || {
        if descriptor.size > MAX_DOCUMENT {
            return Err(Error::new("it is larger than the limit of 4 MiB").into());
        }
        let bytes = source.document(kind, descriptor)?;
        descriptor.check_size(bytes.len() as u64)?;
        descriptor.digest.verify(&bytes)?;
        Ok(bytes)
    };
    let what = if kind == Document::Manifest { "manifest" } else { "configuration" };
    checked().map_err(|error: PullError| error.during(format!("{what} {}", descriptor.digest.short())))
}

/// Follows the manifest or index `top`, whose digest is `digest`, to this machine's image.
pub fn plan(source: &mut dyn Source, digest: Digest, mut top: Vec<u8>) -> Result<Plan, PullError> {
    for _ in 0..=MAX_INDEX_DEPTH {
        match Manifest::read(&top)? {
            Manifest::Image { config, layers } => {
                return Ok(Plan { digest, configuration: fetch(source, Document::Configuration, &config)?, layers });
            }
            Manifest::Index(mut entries) => {
                entries.retain(|entry| source.offers(entry));
                top = fetch(source, Document::Manifest, &oci::choose(entries, &platform::of_this_machine())?)?;
            }
        }
    }
    Err(Error::new(format!("its indexes nest deeper than the limit of {MAX_INDEX_DEPTH}")).into())
}

impl Inner {
    pub(super) fn assemble(
        &self,
        name: &Reference,
        plan: &Plan,
        source: &mut dyn Source,
        job: &Job,
    ) -> Result<Record, PullError> {
        let Configuration { platform, mut diff_ids, run } = Configuration::read(&plan.configuration)?;
        if diff_ids.len() != plan.layers.len() {
            let (listed, described) = (plan.layers.len(), diff_ids.len());
            return Err(
                Error::new(format!("its manifest has {listed} layers and its configuration {described}")).into()
            );
        }
        // Many working images state the builder's architecture, and the machine may have an emulator.
        if !platform::of_this_machine().contains(&platform) {
            log::warn!("image {name} says that it is for {}, and may not run on this machine", printable(&platform));
        }
        // overlayfs needs at least one layer.
        if diff_ids.is_empty() {
            diff_ids.push(Digest::of(b""));
        }
        let layers = oci::chain_ids(&diff_ids);
        let roots: Vec<PathBuf> = layers.iter().map(|layer| self.store.layer_root(layer)).collect();
        let lease = self.store.lease(name, &layers, job)?;
        for (index, (chain_id, diff_id)) in layers.iter().zip(&diff_ids).enumerate() {
            job.begin_layer(index + 1, layers.len());
            let below = roots.get(..index).unwrap_or_default();
            let layer = Layer { chain_id, diff_id, blob: plan.layers.get(index), below };
            self.ensure_layer(&layer, source, job).map_err(|error| {
                // With no layer and no download to keep for the next attempt, the lease would only be litter.
                if index == 0 && !lease.dir.with_file_name(chain_id.hex()).exists() {
                    discard(&lease.dir);
                }
                let digest = layer.blob.map_or(diff_id, |blob| &blob.digest);
                error.during(format!("layer {} of {} ({})", index + 1, layers.len(), digest.short()))
            })?;
        }
        let record = self.store.save(Record {
            name: name.clone(),
            digest: plan.digest.clone(),
            id: Digest::of(&plan.configuration),
            size: layers.iter().fold(0, |sum, layer| self.store.layer_size(layer).saturating_add(sum)),
            layers,
            config: run,
            access: source.access(),
            pulled: source.is_registry(),
        })?;
        lease.discard();
        if let Err(error) = self.store.sweep(job) {
            log::warn!("cannot free unused layers: {}", printable(&error.to_string()));
        }
        Ok(record)
    }

    fn ensure_layer(&self, layer: &Layer, source: &mut dyn Source, job: &Job) -> Result<(), PullError> {
        if self.store.has_layer(layer.chain_id) {
            return Ok(());
        }
        let claim = self.store.claim(layer.chain_id.hex(), job)?;
        // Whoever had the claim before us may have finished the layer.
        if !self.store.has_layer(layer.chain_id) {
            let mut slot = None;
            job.block_on(Box::pin(async { slot = Some(self.layer_slots.acquire().await) }))?;
            let staging = claim.dir.join("staging");
            let spool = claim.dir.join(layer.blob.map_or("blob", |blob| blob.digest.hex()));
            let file = layer.blob.map(|blob| source.layer(blob, &spool)).transpose()?;
            let made = self.make_layer(layer, file, &spool, &claim, job);
            if made.is_err() && job.check().is_err() {
                // The download will serve the next attempt.
                discard(&staging);
                return Ok(made?);
            }
            claim.discard();
            return Ok(made?);
        }
        claim.discard();
        Ok(())
    }

    fn make_layer(&self, layer: &Layer, file: Option<File>, spool: &Path, claim: &Claim, job: &Job) -> Result<()> {
        let total = layer.blob.map_or(0, |blob| blob.size);
        let mut blob: Box<dyn Read> = match file {
            Some(file) => Box::new(file.take(total)),
            None => Box::new(std::io::empty()),
        };
        let watch = |done| {
            job.report(Stage::Unpacking, done, total);
            job.check()
        };
        let staging = claim.dir.join("staging");
        let mut watched = Measured::new(&mut blob, None, &watch);
        let size = unpack(&mut watched, layer.diff_id, &staging.join("root"), layer.below, job)?;
        // Gone before the flush, a small download never reaches the disk at all. A large one is there already, and
        // stays in case the power fails during the flush.
        drop(blob);
        if total < CHECKPOINT_BYTES && spool.exists() {
            std::fs::remove_file(spool).cannot("remove", spool)?;
        }
        self.store.publish_layer(layer.chain_id, claim, &staging, size)
    }
}

struct Layer<'a> {
    chain_id: &'a Digest,
    diff_id: &'a Digest,
    /// `None` for the empty layer of an image that has no other.
    blob: Option<&'a Descriptor>,
    below: &'a [PathBuf],
}
