"""The route of one call: the primary's tier, then one for each entry of its chain."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial

from resilience.config.chain_keys import matching_keys
from resilience.config.messages import quoted, suggestion
from resilience.config.schema import ChainEntry, Config, PoolMember
from resilience.dialects.endpoints import Kind
from resilience.errors import ConfigError
from resilience.policy.keys import Key
from resilience.policy.providers import Provider, Providers
from resilience.policy.targets import Target, Tier

_CACHED = 1024  # Calls repeat their models and paths.
_LONGEST_CACHED_MODEL = 512  # No real name is longer, and a caller may send one of any size.


class Route:
    """Most calls never leave the first tier, so the others are worked out when first read."""

    __slots__ = ("_find_fallbacks", "_tiers", "affinity", "first", "kept_keys", "primary", "role")

    def __init__(
        self,
        primary: Target,
        first: Tier,
        role: str | None = None,
        find_fallbacks: Callable[[], Sequence[Tier]] = tuple,
    ) -> None:
        self.primary = primary  # The target that the caller's request names.
        self.first = first
        self.role = role
        self.affinity: str | None = None  # The format in which to find its conversation, if any.
        self.kept_keys: Mapping[str, str] = {}  # The key to start with, at a provider.
        self._find_fallbacks = find_fallbacks
        self._tiers: tuple[Tier, ...] = ()

    @property
    def tiers(self) -> tuple[Tier, ...]:
        self._tiers = self._tiers or (self.first, *self._find_fallbacks())
        return self._tiers

    def __getitem__(self, index: int) -> Tier:
        return self.tiers[index] if index else self.first


class Router:
    """One config's pools and fallback chains."""

    def __init__(self, config: Config, providers: Providers) -> None:
        declared = config.retry.fallback_chains
        self._providers = providers
        self._described = {e.model: e for chain in declared.values() for e in reversed(chain)}
        self._pools = {member.target: pool for pool in config.pools.values() for member in pool}
        self._cached_first_tier = lru_cache(_CACHED)(self._first_tier)
        self.chains: Mapping[str, Sequence[ChainEntry]] = (
            declared if config.retry.model_fallback else {}
        )

    def route(
        self,
        provider: Provider,
        model: str | None,
        path: str,
        kind: Kind,
        own: Key | None,
        role: str | None,
    ) -> Route:
        """`own` is the request's own key, for a provider that has none in the config."""
        if role and self.chains and role not in self.chains:
            self._providers.warn_once(
                f"no chain in retry.fallback_chains has the role {quoted(role)}, so it changes "
                f"nothing.{suggestion(role, self.chains)}"
            )
        is_short = len(model or "") <= _LONGEST_CACHED_MODEL
        find = self._cached_first_tier if is_short else self._first_tier
        primary, tier = find(provider, model, path, kind, own)
        return Route(primary, tier, role, partial(self._fallbacks, primary, tier, kind, role))

    def pinned(self, route: Route, key: Key, kind: Kind) -> Route:
        """The route with one key in place of its first tier."""
        named, role = route.primary, route.role
        primary = Target(named.provider, named.model, (named.key_like(key),), path=named.path)
        tier = Tier([primary])
        return Route(primary, tier, role, partial(self._fallbacks, primary, tier, kind, role))

    def to_issuer(self, route: Route, issuer: Target, key: Key) -> Route | None:
        """The route to the fallback or pool member that gave out an id, if it can be reached."""
        name, site = issuer.provider.name, issuer.provider.site
        is_shared = (issuer.is_substitute or issuer.member) and not key.own
        if not is_shared or name not in self._providers.by_name:
            return None
        now = self._target(route.primary, issuer.options, name, issuer.model, issuer.member)
        if now.provider.site != site or not now.keys:
            return None
        fallback = Target(now.provider, now.model, (now.key_like(key),), now.options)
        return Route(fallback, Tier([fallback]), route.role)

    def description_of(self, target: Target) -> ChainEntry:
        """A primary has no entry of its own, but a chain may describe the same model."""
        options = target.options
        return options if options.model else self._described.get(target.name, options)

    def chain_for(self, primary: Target, kind: Kind, role: str | None) -> Sequence[ChainEntry]:
        provider, model = primary.provider.name, primary.model or ""
        keys: Iterable[str | None] = matching_keys(self.chains, provider, model)
        if kind is Kind.GENERATION:
            keys = [*keys, role, "default"]
        elif kind is Kind.MODEL_BOUND:
            keys = [key for key in keys if key and "*" not in key]
        else:
            keys = [f"{provider}/*"] if kind is Kind.PLAIN else []
        return next((self.chains[key] for key in keys if key and key in self.chains), ())

    def _first_tier(
        self, provider: Provider, model: str | None, path: str, kind: Kind, own: Key | None
    ) -> tuple[Target, Tier]:
        members = self._members(provider.name, model, kind)
        named = next((m for m in members if m.target == (provider.name, model)), None)
        primary = Target(provider, model, (own,) if own else provider.keys, None, path, named)
        if named is None:
            return primary, Tier([primary])
        others = partial(self._target, primary, ChainEntry.model_construct())
        return primary, Tier(primary if m is named else others(*m.target, m) for m in members)

    def _fallbacks(self, primary: Target, first: Tier, kind: Kind, role: str | None) -> list[Tier]:
        tiers: dict[object, Tier] = {(first.id, "{}", ()): first}
        for entry in self.chain_for(primary, kind, role):
            name, model = entry.target
            named = primary.model if model == "*" or kind is Kind.PLAIN else model
            if members := self._members(name, named, kind):
                tier = Tier(self._target(primary, entry, *m.target, m) for m in members)
            else:
                tier = Tier([self._target(primary, entry, name, named)])
            tiers.setdefault((tier.id, repr(entry.set), entry.drop), tier)
        return list(tiers.values())[1:]

    def _members(self, name: str, model: str | None, kind: Kind) -> Sequence[PoolMember]:
        is_portable = kind in (Kind.GENERATION, Kind.MODEL_BOUND)
        return self._pools.get((name, model or ""), ()) if is_portable else ()

    def _target(
        self,
        primary: Target,
        entry: ChainEntry,
        name: str,
        model: str | None,
        member: PoolMember | None = None,
    ) -> Target:
        provider, keys, why_not = self._providers.by_name[name], primary.keys, ""
        if provider is not primary.provider:  # Within one provider, a tenant keeps its own key.
            try:
                provider = self._providers.as_fallback(provider, primary.provider)
                keys = provider.fallback_keys()
                why_not = "" if keys else f"it has no key; set {provider.key_variables[0]}"
            except ConfigError as error:
                keys, why_not = (), str(error)
        options = entry.model_copy(update={"model": member.model}) if member else entry
        return Target(provider, model, keys, options, primary.path, member, why_not)
