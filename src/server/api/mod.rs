//! The standalone node's Kubernetes API, over HTTPS. Only the administrator's certificate is let in.

mod authority;
mod listen;

pub use authority::Authority;
pub use listen::{Settings, Whereabouts};

pub fn serve(
    node: std::rc::Rc<crate::node::Node>,
    _: crate::store::Store,
    settings: Settings,
) -> crate::sys::Result<crate::sys::task::Task> {
    let listener = settings.listen(node.dirs())?;
    Ok(crate::sys::task::spawn(async move { drop(listener) }))
}
