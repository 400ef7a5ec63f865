//! The store as the node and the controllers see it.

use serde_json::Value;

use super::plan::Request;
use super::{Follower, PatchType, Start, Store, Write};
use crate::api::{Address, Api, Change, Changes, Page, Reply, Selector, Watch};
use crate::model::Object;
use crate::sys::task::Boxed;

impl Store {
    fn write_local<'a>(&'a self, at: &'a Address, write: Write<'a>) -> Boxed<'a, Reply<Object>> {
        Box::pin(async move { Ok(Object::from_json(self.carry_out(Request::local(at, write)).await?.json)?) })
    }
}

impl Api for Store {
    fn get<'a>(&'a self, at: &'a Address) -> Boxed<'a, Reply<Object>> {
        Box::pin(async { Ok(Object::from_json(self.read(at)?)?) })
    }

    /// The objects share their text with the store, so one page costs no more than several.
    fn list<'a>(&'a self, at: &'a Address, selector: &'a Selector, next: &'a str) -> Boxed<'a, Reply<Page>> {
        Box::pin(async {
            let listing = self.select(at, selector, 0, next)?;
            let mut page = Page { version: listing.version, ..Page::default() };
            for json in listing.items {
                page.items.push(Object::from_json(json)?);
            }
            Ok(page)
        })
    }

    fn watch(&self, at: &Address, selector: &Selector, version: &str) -> Reply<Watch> {
        Ok(Watch(Box::new(self.follow(at, selector, Start::Version(version))?)))
    }

    fn create<'a>(&'a self, at: &'a Address, object: &'a Value) -> Boxed<'a, Reply<Object>> {
        self.write_local(at, Write::Create(object))
    }

    fn update<'a>(&'a self, at: &'a Address, object: &'a Value) -> Boxed<'a, Reply<Object>> {
        self.write_local(at, Write::Replace(object))
    }

    fn patch<'a>(&'a self, at: &'a Address, patch: &'a Value) -> Boxed<'a, Reply<Object>> {
        self.write_local(at, Write::Patch(PatchType::Strategic, patch))
    }

    fn delete<'a>(&'a self, at: &'a Address, options: &'a Value) -> Boxed<'a, Reply<()>> {
        Box::pin(async { self.carry_out(Request::local(at, Write::Delete(options))).await.map(drop) })
    }
}

impl Changes for Follower {
    fn next(&self) -> Boxed<'_, Reply<Option<Change>>> {
        Box::pin(async {
            let event = Follower::next(self).await?;
            let object = Object::from_json(event.json)?;
            Ok(Some(if event.kind == "DELETED" { Change::Deleted(object) } else { Change::Put(object) }))
        })
    }
}
