"""The phrases that show what a reply thinks of an option.

They are matched against lower-case words and marks, each after one space, without articles, and with `@` for a mention.
A cue named BEFORE or AFTER is matched against that side of the mention's own sentence.
"""

import re


def _cue(pattern: str) -> re.Pattern[str]:
    """A line break in `pattern`, with the indent after it, is for the eye only."""
    return re.compile(re.sub(r"\n *", "", pattern))


_FILLER = r"""(?: (?:most|very|likely|probably|clearly|definitely|certainly|undoubtedly|obviously|therefore|thus|then
    |actually|indeed|really|however|still|simply|just|here|now|in fact|[,:(\[\]=→-]))*"""
_IS = r"""(?:is|was|are|(?:must|should|will|has to|seems to|appears to|likely to) be|looks(?: like)?|remains|seems)"""
_GOOD = r"""(?:correct|right|best|true|accurate|closest|final|better|my|only (?:\w+ )?(?:one|option|choice)
    |(?:most|more|very) (?:likely|accurate|plausible|appropriate|fitting|suitable|reasonable|probable|consistent))"""
_BAD = r"""(?:wrong|incorrect|false|unlikely|impossible|inaccurate|implausible|irrelevant|unsupported|inconsistent
    |ruled out|eliminated|excluded|rejected|absent|tempting|distractor|trap|mistake|less|least|worst)"""
_ENDS = r"""(?=$| [^\w ]
    | (?:because|since|as|here|given|based|for|and|so|but|with|to|of|in|among|that|than|due|consistent)\b)"""

# For a choice

# "The answer is @", in English and a few other languages
STATED_BEFORE = _cue(rf"""(?:
    \b(?:answer(?: (?:choice|option|letter))?|(?:{_GOOD}|selected|chosen) (?:option|choice|pick|guess|letter|response))
        (?:(?: ,)? (?:to|for|that|which|from|among|based|given|i|you)(?: [\w@,-]+){{1,9}}?)?
        {_FILLER}(?: {_IS}| to(?: be)?)?
    |^ (?:option|choice|prediction|conclusion|verdict|selection|solution|result|response|ans) :
    |\b(?:i|we)(?: (?:would|will|am|must|should|have|have to|going to|inclined to))*{_FILLER}
        (?: (?:choos|chos|pick|select|prefer|tak|say|guess|answer|vot|opt|settl)(?:e|ed|ing)?(?: for| on)?
        | (?:go|going|stick) (?:with|for))
    |\b(?:i|let me)(?: will| am)? (?:revis|chang|switch|correct|amend)(?:e|ing)?(?: that| it| this| my \w+)? to
    |\b(?:respuesta|réponse|antwort|resposta|risposta|antwoord|ответ)(?: corre[ct]+[ae])?
        (?: (?:es|est|ist|lautet|é|è))?(?: (?:la|l|die))?
    |(?:答 案|选|选 择|正 解|答 え|정 답)(?: [是为為は은])?(?: 选 项)?
    ){_FILLER}$""")
# "So it is @"
PICKED_BEFORE = _cue(rf"""(?:
    \b(?:so|thus|hence|therefore|leaves|leaving|making it|makes it|namely|i think|i believe|go(?:ing)? with
        |(?:leads?|brings?|gives?) (?:me|us)(?: to)?|its|choose|pick|select|lean(?:ing)? towards?)
    |\b(?:it|this|that|answer){_FILLER} (?:{_IS}|would be)
    |\b{_GOOD}(?: \w+){{0,6}}{_FILLER} (?:{_IS}|would be|:)
    |\b(?:matches|fits)(?: best)?(?: {_IS})?
    |\b(?:matching|(?:correspond(?:s|ing)?|points?|closest) to|(?:aligns|consistent) with
        |described by|supports|favou?rs)
    |^ (?:so|thus|hence|therefore|overall|in (?:summary|conclusion))\b.* (?:is|was|are|with|in)
    |^ (?:(?:seems|looks) like|probably|likely|most likely|clearly|definitely)|[→=]|^ (s?he|they) .* , so \1 (?:is|are)
    ){_FILLER}$""")
# "@ fits best"
PICKED_AFTER = _cue(rf"""(?: , which)?{_FILLER} (?:
    (?:(?:{_IS}|would be){_FILLER} )?
        (?:{_GOOD}(?: (?:answer|option|choice|one|match|fit|description|pick|guess|outcome|result|explanation
            |reason|cause|statement|summary|order|sequence|scenario|interpretation))*|answer|it is){_ENDS}
    |{_IS} (?:(?:one|option|only \w+) that|what|how|why|supported|shown|consistent)
    |(?:fits|matches|captures|aligns)(?! (?:poorly|badly|nothing|no|none|neither|less|worse))
    |(?:remains|works|applies){_ENDS}|(?:best|correctly|accurately) \w+s|describes (?:\w+ ){{0,3}}best|makes most sense
    )\b""")
# A mention that stands by itself has one of each.
FRESH_START = _cue(r"""(?:^|, but|\b(?:wait|no|actually|sorry|correction|i meant?|make that|second thought
    |in short|in summary|in conclusion|overall))[ ,:-]*$""")
PAUSE = _cue(r"$| [^\w '+=%]| (?:because|since|as|for sure|obviously|i think|to me)\b")
# A bare letter that ends such a sentence is a choice.
LEADS_TO_A_LETTER = _cue(r"(?:[:,-]|(?<!name )(?<!label )\b(?:is|was)|\b(?:shows|(?:ends|ended) (?:with|in)))$")

# Against a choice

DENIED_BEFORE = _cue(r"""\b(?:not|(?<!with )no(?! (?:question|,))|nothing|nobody|never|neither|nor|none|without|little
    |than|instead of|unlike|except|anything but|opposed to|apart from|far from|against|(?<=@ )over
    |doubt\w*|disagree\w*|hard to|rul\w+ out|cross(?:ed)? (?:out|off)|eliminat(?:e[sd]?|ing)|exclud\w+|reject\w*
    |discard\w*|dismiss\w*|wrong|incorrect|false|unlikely|impossible|least|worst|mistaken? (?:for|is)
    |(?:second|next)(?: -)? (?:best|most|choice|closest)|runner - up|avoid\w*|almost|nearly|hardly|fails? to
    |nicht|keine?|niet|pas|não|non|ni|nie|inte|ikke|не|不|非)\b""")
DENIED_AFTER = _cue(rf"""(?: , which)?{_FILLER} (?:{_BAD}{_ENDS}|contradicts|fails
        |(?:{_IS}|(?:can|would) be){_FILLER}(?: also)? (?:{_BAD}|out{_ENDS}))\b
    | (?:(?:is|are|was|were|does|do|did|can|would|could|has) )?(?:also )?(?:not(?! @)|never|hardly|barely)\b
    | , i do not think|(?: [,:-])? no(?:$| ,)| no @
    | (?:で は|じ ゃ|(?:[이가] )?아 [닙니])""")
# A condition or a first impression, which reaches past commas
SUPPOSED_BEFORE = _cue(r"""\b(?:if|unless|suppos\w+|assuming|otherwise|in case|initial(?:ly)?
    |originally|earlier i|thought(?! ,)|(?:previous|earlier|tempting) answer|(?:options|choices) are)\b
    |^(?!.* (?:is|was) \w+ at first$).* at first\b|^ first ,$|(?:^|,) (?:had|were|should) """)
# "@ would need a rally", "@ means that", or a question
SUPPOSED_AFTER = _cue(r"""(?: (?!because|since|as |and |wh)[\w@]+){0,6}
        (?: if| unless| (?<!is )only(?= \w)| at first| part(?:ial)?ly)\b
    |(?: , which)? (?:would(?! be (?:correct|right|best|my|answer|most))
        |(?:could|might|may) (?:be (?:confused|mistaken|tempting)|seem|look|appear)
        |means|says|states|suggests|implies|requires|refers|claims|mentions|(?:occurs|happens|is) when|is defined)\b
    | would be(?: \w+){1,3} (?:had|were|with|when)\b| , (?:(?:only )?if|for example|for instance)\b|.* \?$""")
# An example, an object of thought, or what others say
CITED_BEFORE = _cue(r"""\b(?:tempt\w+ to|for example|such as|format|whether|between|confidence
    |would have|(?<!i )would answer
    |(?:some|many|people|others|you|might|may|could) (?:\w+ )?(?:say|said|think|argue|pick|choose|suggest\w*)
    |(?:might|may|could) (?:look|seem|appear)|question asks)\b|(?:@|key) (?:says|claims|states|\w+ about)\b
    |\b(?:consider(?:ing)?|check(?:ing)?|look(?:ing)? at|as for|regarding|examine|evaluate|start with
        |(?<!is )(?<!ly )(?<!talks )about|(?:al)?though)$|^ for$""")
POSSIBLE_BEFORE = _cue(r"\b(?:could|might|may|maybe|perhaps|possibl[ey]|either|or|equally)\b|\b(?:as well as|also)$")
POSSIBLE_AFTER = _cue(r"""(?: ,)? (?:or(?! rather)|maybe|perhaps)\b| (?:could|might|may|also)\b
    | (?:is|are|seems|remains|looks) (?:(?!most)\w+ )?(?:also|equally|possible|possibility|plausible|just as)\b
    |(?: \w+){1,3} (?:as well|too)$""")
# A second choice beside the first
ADDED_BEFORE = _cue(r"^ (?:or(?! rather)|alternatively)\b|\b(?:so|as) is$")
# "@ fits, but only at the start"
HALF_HEARTED = _cue(r"(?! is (?:correct|answer|best))[^@]* (?:but|however|yet)\b[^@]*$")
# "It looks like an ace, but the ball is out"
TAKEN_BACK = _cue(r" (?:but|however|yet)\b")
# What doesn't lead up to a choice: "there is a case for (A)"
OBLIQUE_BEFORE = _cue(r"\b(?:for|out|off|from|of|beyond|besides|(?:i|we) (?!see)\w+(?: \w+)?)$")
# Another time than the one asked about, or what was only meant to happen
ASIDE = _cue(r"""\b(?:before|previous(?:ly)?|earlier|until|despite|usually|typically|starts?|begins?|first(?= ,| \w+s$)
    |pretends?|fakes?|wants?|prepares?|attempts?|tries|tried|about to|briefly)\b
    |\b(?:after|during|over|under|for|stops|finished|past|similar to|number)$|\bafter(?= \w+$)""")
CONCESSION = _cue(r"(?:^ while|though|whereas)[^,;]*$")
ORDER = _cue(r"\b(?:first|second|third|last|later|next|then|after|before)\b")
SEQUEL = _cue(r"(?: ,)?(?: and)? (?:then|later|before)\b| and \w+$")
REFUSAL = _cue(r"""\b(?:(?:can not|could not|(?:unable|not able|impossible|hard|difficult|not possible) to)
        (?: \w+)? (?:tell|say|determined?|see|view|watch|access|answer|decide|know|identify|choose|make out)
    |not (?:sure|clear|certain|know|enough)|unsure|unclear|none of(?! other)|no (?:video|clip))\b""")

# The odd one out: a question that asks for it, and what a reply says of it or of the others

ASKS_FOR_THE_ODD_ONE = _cue(r"""(?:(?!\b(?:why|how|if|when|while|after|before|because|at least)\b| who\b).)*?
    (?<!or )\b(?:(?:not|never)(?: be)? (?P<verb>\w+)
    |(?P<word>except|least|absent|missing|(?:incorrect|false)(?= (?:[^\w ]|statement|about|based|according)|$)))\b""")
UNSEEN = _cue(r"""(?:not|never)(?: be)? (?:show[ns]?|seen?|appears?|visible|present|featured?|included?|depicted)\b
    |missing|absent|(?<![:-] )no$|but not$""")
UNTRUE = _cue(r"false|incorrect|untrue|inaccurate|not (?:true|correct|accurate)")
SEEN_AFTER = _cue(rf"{_FILLER}(?: {_IS})?(?: all| both)? (?:shown|visible|present|appears?|supported|yes)\b")
TRUE_AFTER = _cue(rf"{_FILLER}(?: {_IS})?{_FILLER} (?:true|correct(?= [,:;-])|accurate)\b")
# "@ is missing from the clip", but not "@ is missing its wheel" or "@ is not seen at the start"
WHOLLY = _cue(r"$| [^\w @]| (?:because|since|as|so|and|anywhere|at (?:all|any)|(?:in|from) (?:this )?(?:video|clip))\b")
QUALIFIED = _cue(r"\b(?:if|whether|maybe|perhaps|may|might|could|until|at first|nor|not (?:think|sure|say))\b|\?")

# The parts of a sentence

# Where the reach of a "not" ends: the nearer holds for a mention with a cue in its favour. And that of an "if".
NEW_CLAUSE = _cue(r"[,;]|:(?= \w)|\b(?:and|so|thus|hence|therefore|but|because|since)\b| - ")
NEW_CLAIM = _cue(r"""@ ,|;|(?<!anything )\b(?:but|so|thus|hence|therefore|which|leaves|leaving|making|resulting
    |instead(?! of))\b""")
CONTRAST = _cue(r";|\b(?:but|however|yet)\b")
# What stands before a clause's subject, and after it
CLAUSE_BEGINS = _cue(rf"""(?:^|[^\w @]
    |\b(?:so|thus|hence|but|and|that|think|believe|say|only|while|because|since|means|makes|making|answer)){_FILLER}$""")
VERB = _cue(r""" (?:is|are|was|were|would|does|do|did|has|can|could|might|may|seems|looks|appears|describes|fits|matches
    |ist|es|est|è|é|no es|não|non|ne|n|不|是|错|は)\b""")

# What a reply may put into an option's words: "he quietly reads", "a thick book", "eggs first, then adds flour"
ADVERB = _cue(r" (?:\w{3,}ly|\w+self|straight|just|still|well)(?: ,)?(?: and)?")
ADJECTIVE = _cue(r"(?: his| her| its| their)?(?: \w+ -)? (?!\w+(?:[^s\W]s|ing)$)[a-z]{3,}")
NEXT_STEP = _cue(r"(?: first| next)?(?: ,| and| then| next| finally)+(?: (?!first)[a-z]{3,}(?: in)?)?")
ALTERS_A_QUOTE = _cue(rf"""{DENIED_BEFORE.pattern}|{POSSIBLE_BEFORE.pattern}|{SUPPOSED_BEFORE.pattern}
    |\b(?:(?:bare|rare|usual|typical|occasional|previous|brief|part(?:ial)?|supposed|un\w+)ly|own|skips?|omits?|but|like
    |from|for|with|off|over|\w*side|under|above|near\w*|be(?:low|hind|yond|fore)|a(?:round|cross|fter)|toward\w*)\b""")

# A comment on one item of a list

PRAISE = _cue(r"\b(?:correct|yes|true|matches|fits|accurate(?:ly)?|consistent|exactly|best|supported)\b")
BLAME = _cue(rf"\b(?:not|no|never|nothing|neither|none|{_BAD})\b")
RESERVE = _cue(r"\b(?:if|would|could|might|may|but|partly|partially|possibl[ey])\b|\?")
OTHERS_FOLLOW = _cue(r"\b(?:explanation|reason(?:ing)?|why|others?|analysis)\b")

# Between two mentions

# The choice so far is withdrawn.
RETRACTION = _cue(r"""(?:[^\w ]|\bbut|\bno|\boh) (?:wait(?! for)|hold on|hmm+|oops|correction|scratch that)\b
    |\b(?:on second thought|my mistake|i (?:was|am) wrong|i take (?:that|it) back|actually (?:, )?no)\b
    |\blet me (?:re(?:consider|think|watch|check|-)|correct|look again)
    |\b(?:actually|no) (?:, )?i (?:am )?(?:not sure|can not (?:tell|decide|say))
    |^[ .,:-]*(?:no , )?(?:this|that) is (?:wrong|incorrect|not (?:right|correct))|\n question (?:\d+ )?:""")
# It may be replaced by a pointed one, or by a statement.
REVISION = _cue(r"""\b(?:actually|sorry|i meant?|or rather|make that|on reflection|look(?:ing)? (?:again|closer)
    |closer (?:look|inspection)|re(?:watch|consider|view)ing|chang\w+ my|edit|update|let me(?! explain| know)|let 's)\b
    |[.,-] no[ ,]*$""")
TURN = _cue(r"\b(?:but|however|final|revised|corrected|instead)\b")
# A reply that is cut off after this may have been about to change its mind.
HESITATION = _cue(r"[.\n] (?:but|however|unless|although|yet|alternatively)\b")
